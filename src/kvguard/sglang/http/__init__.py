"""The adapter for SGLang's HTTP process and its `Engine`. It connects them to `kvguard.serving`.

hooks, app, worker, warmup   Attach the middleware to SGLang's app, in every tokenizer worker.
engine, objects              SGLang as `serving` sees it, and the types of what is read from SGLang.
generate                     Gives each request its salt and its ticket. Read this one first.
fields, ranges, costs        SGLang's request fields: which may be set, to what, and at what cost.
handles, responses           Request, session and response ids.
tokenizing, validation       Bounds on the work that a body causes before it becomes a request.
media, media_identity        Where a request's media may come from, and what they are cached under.
patterns                     Stop patterns, grammars and tool schemas, before SGLang parses them.
caches                       Turns off the caches that all tenants would share.
"""
