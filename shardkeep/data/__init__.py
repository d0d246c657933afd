"""`ElasticDataLoader`, whose position does not depend on the world size."""
