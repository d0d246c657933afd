"""What a root must hold, worked out from everything that was ever done to it.

It shares no code with the package. It never forgets a checkpoint, so it needs only parents.
"""

import dataclasses


@dataclasses.dataclass(eq=False)
class Saved:
    number: int
    job: int
    step: int
    loss: float
    parent: "Saved | None"
    rules: dict
    name: str = ""
    harm: str | None = None
    known_damaged: bool = False
    has_nan: bool = False
    is_thinned: bool = False

    def line(self):
        """Itself and its ancestors, oldest first."""
        return [*(self.parent.line() if self.parent else []), self]


def chosen(rules, saves):
    """What the rules keep of some saves, which are given oldest first."""
    if not rules:
        return set(saves)
    keep = set(saves[-rules.get("keep_last", 1) :])
    for save in saves:
        again = any(other.step == save.step and other.number > save.number for other in saves)
        if "keep_every" in rules and save.step % rules["keep_every"] == 0 and not again:
            keep.add(save)
        if "keep_best" in rules:
            _, mode, count = rules["keep_best"]
            sign = 1 if mode == "min" else -1
            ahead = [
                o for o in saves if (sign * o.loss, o.number) < (sign * save.loss, save.number)
            ]
            # Saves of one step with one loss, as a rollback by `copy` makes, share a place.
            places = {(o.step, o.loss) for o in ahead}
            has_a_place = len(places) < count and (save.step, save.loss) not in places
            keep.update([save] * (len(ahead) < count or has_a_place))
    return keep


class Oracle:
    def __init__(self):
        self.standing = []
        self.count = self.job = 0
        self.rules, self.parent, self.reach = {}, None, None

    def restart(self, rules):
        self.job += 1
        self.rules, self.parent, self.reach = rules, None, None

    def resume(self, step=None):
        """The save that a resume must give, or None if it must fail."""
        if step is None:
            tries = [it for it in self.standing[-1].line() if it in self.standing]
            tries = [it for it in tries if not it.is_thinned]
        else:
            saves = [it for it in self.standing if it.step == step]
            tries = ([it for it in saves if it in self.standing[-1].line()] or saves)[-1:]
        for save in reversed(tries):
            if save.is_thinned:  # It was named, and does not fit the state.
                return None
            save.known_damaged = save.harm is not None
            if not save.harm:
                self.parent = save
                self.reach = self.reach if save.job == self.job else save
                return save
        return None

    def save(self, step, loss):
        self.count += 1
        self.parent = Saved(self.count, self.job, step, loss, self.parent, self.rules)
        self.standing.append(self.parent)
        return self.parent

    def _may_delete(self, save):
        return save.job == self.job or (
            self.reach is not None
            and save.number <= self.reach.number
            and save.line()[0] is self.parent.line()[0]
        )

    def _kept(self, rules, saves):
        line = [it for it in saves if it in self.parent.line()]
        sound = [it for it in line if not it.known_damaged]
        whole = [it for it in sound if not it.is_thinned]
        return set().union(*(chosen(rules, among) for among in (whole, sound, line, saves)))

    def needs_force(self, save):
        """Whether its run has no other checkpoint to resume."""
        line = self.standing[-1].line()
        others = (
            line if save in line else [it for it in self.standing if it.line()[0] is save.line()[0]]
        )
        usable = (it for it in others if not (it.harm or it.known_damaged or it.is_thinned))
        return not (save.is_thinned or any(it in self.standing and it is not save for it in usable))

    def must_stand(self, rules=None):
        """After a save. An unreadable record may hold a place, if the job read it in time."""
        mine = [it for it in self.standing if self._may_delete(it)]
        kept = self._kept(self.rules if rules is None else rules, mine)
        return {it for it in kept if it.harm != "record"} | set(self.standing).difference(mine)

    def may_stand(self):
        readable = [it for it in self.standing if self._may_delete(it) and it.harm != "record"]
        return self._kept(self.rules, readable) | set(self.standing).difference(readable)


class SafetyRules:
    """Two rules that hold whatever the retention policy is, for the saves of one run."""

    def __init__(self):
        self.saves = []
        """All that were acknowledged, in order. The last one's lineage is the current one."""

    def acknowledge(self, step, parent, *, has_nan):
        self.saves.append(Saved(len(self.saves) + 1, 0, step, 0, parent, {}, has_nan=has_nan))
        return self.saves[-1]

    def healthy(self):
        return [it for it in self.saves[-1].line() if not it.has_nan]

    def allows_deleting(self, save, in_root):
        """Nothing goes unless a newer checkpoint of the lineage is known to be usable.

        A diverged one is itself of no use. One that has lost its record stays for a long while.
        """
        usable = (it for it in self.healthy() if it.harm != "record" and not it.known_damaged)
        is_replaced = any(it.number > save.number and it in in_root for it in usable)
        return save.harm != "record" and (save.has_nan or is_replaced)

    def must_resume(self, in_root):
        """Only a rollback abandons commits, so a resume takes the lineage's newest good one.

        The newest healthy save must be somewhere. The nodes need not have kept an older one.
        """
        healthy = self.healthy()
        return [it for it in healthy if not it.harm and (it in in_root or it is healthy[-1])][-1]
