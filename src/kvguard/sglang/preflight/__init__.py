"""Whether a launch would start, and at which level, told before any weights are loaded.

`report` judges SGLang's arguments, for a real start and for `kvguard check` alike. `command` gets such
arguments from a command line, and `gpus` lets SGLang resolve them for a GPU that is not there.
"""
