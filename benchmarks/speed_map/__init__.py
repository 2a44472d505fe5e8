"""jaxsl beside its fastest peer at the sizes that papers run: the map, the paper-size workloads and the single calls.

`designs.py` makes the data, `peers.py` fits it without jaxsl, and `learners.py` pairs each learner with its peers.
`races.py` times a pair and checks that it agrees, in a process of its own from `workers.py`. `papers.py` has the named
workloads. `report.py` prints and saves the figures, and `picture.py` draws them.
"""
