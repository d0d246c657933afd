#!/bin/bash
# Runs train_nodes.py past the time limit: sbatch examples/slurm.sbatch /shared/run
# To save every step to the nodes as well, name a directory that each node has to itself:
#     sbatch examples/slurm.sbatch /shared/run --local-dir /mnt/nvme/shardkeep
# It must outlive the job, so its name has no job id. Many sites empty $TMPDIR and /dev/shm.
# Set --cpus-per-task to a node's cores: torchrun is the one task, and its 8 ranks share them.
# This script has not been run on a Slurm cluster.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# Five minutes before the limit, Slurm signals this shell, which passes SIGTERM to each torchrun.
out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On preemption Slurm signals every process and requeues the job itself. Outlive the save.
trap : TERM

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# The seconds that the ranks get for their save. Before torch 2.12 they get 30, whatever this says.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$head:29400" --rdzv-id "$SLURM_JOB_ID" \
    examples/train_nodes.py "$@" &
training=$!

# A trapped signal interrupts `wait`, so wait until srun has really ended.
while true; do
    wait "$training"
    status=$?
    kill -0 "$training" 2>/dev/null || break
done

if [ -n "$out_of_time" ] && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
