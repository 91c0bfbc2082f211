"""The two caches, and the stores that hold their bytes. Neither cache imports the other.

decode/   The decode cache: a decoder's result, by the content that it was given.
samples/  The sample cache: the part of a sample that is the same in every epoch, by its index.
store/    Bytes by name, shared between processes. It knows nothing of what they mean.
"""
