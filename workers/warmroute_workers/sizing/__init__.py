"""How many workers a workload needs: step times measured on a worker, and a search by simulation."""
