"""The live check that replicas are equal, and the gradient reduction that keeps them so.

    api, settings, messages    what the user calls, sets and reads
    listeners                  what the job does: steps, backward passes, checkpoints
    param_table, declarations  this rank's parameters, and what the rules shared with `replicas` say of them

`ReplicaGuard` and `firstdiff guard`:

    guard, automatic           when to check, and what to do about a drift
    param_scan, agreement      what each rank says of its parameters, and from that, who must agree
    checker, drift, channel    one check, its arithmetic, and the process group that it runs on
    network                    the address at which that group listens
    save_check                 the check before `torch.save`, which needs no other rank to save

`keep_replicas_equal`:

    sync_plan, meshes, regions over which ranks each gradient needs an average or a sum
    gradient_sync              reduces them in buckets during backward
"""
