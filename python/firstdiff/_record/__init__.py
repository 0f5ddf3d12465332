"""A recording session. The hook sees each op; this package tells it what ops do not show.

api          starts a session, for the command and for `firstdiff.record`
sessions     the session's life: which steps it records, and how it ends
patches      where modules, loaders, backward passes and steps begin and end
collectives, cuda, kernels    more patches, for work that passes PyTorch's callbacks by
models       the names of modules, and marks on their state
results      marks on what else a job leaves behind: its final models, what it saves and what it watches
facts        versions, hardware, settings and ranks
replay       runs one op again, for `firstdiff confirm`
build, bindings, trace        compile the hook, load it, and hand it Python's values
"""
