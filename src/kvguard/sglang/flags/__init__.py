"""Which of SGLang's server arguments kvguard accepts.

Every argument is in one of three tables: `harmless`, `guarded` or `refused`. `choices` lists the values of
those whose values differ in safety. `features` checks a launch against the tables, and `launch` finds
what the user passed. `obstacle` is the form of each finding.
"""
