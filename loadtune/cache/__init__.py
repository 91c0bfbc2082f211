"""The caches, and the stores that hold their bytes.

copies/   Copies of files on slow storage, by their identity, size and times.
decode/   The decode cache: a decoder's result, by the content that it was given.
disk/     Bytes by name, in a folder that outlives the job.
samples/  The sample cache: the part of a sample that is the same in every epoch, by its index.
store/    Bytes by name, shared between processes. It knows nothing of what they mean.
"""
