"""Detached and keyed runs across the cluster, and `runs.*` through any node.

- `stored` is what the object store has of a run. Its create-only objects decide every race.
- `ledger` uses that from the event loop, and ends the runs that no engine will end.
- `keeper` goes with a run through this node's engine, and `submission` gives a request its run.
- `workflow` is how a detached run waits in Temporal, and `dispatch` hands it to a node.
- `finding` serves `runs.get`, `runs.attach` and `cancel`, and `listing` serves `runs.list`.
- `removal` takes runs out of the store. `upkeep` has it remove the old ones, and mends what a crash has left.
"""
