"""Communication between ranks: rounds over the c10d Store, and peer-to-peer links."""
