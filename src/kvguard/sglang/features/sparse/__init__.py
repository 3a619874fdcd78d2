"""The sparse attention of DeepSeek V3.2 and GLM 5.

The indexer's cache lies at the first pool's pages, so their tags, scrubs and checksums cover it.
"""
