"""How a batch is split among replicas, and how their results are gathered."""
