"""The decode cache: in workers, decoding the same bytes again returns the stored result.

decoding.py  `DecodeCache`, which a loader opens and its workers install.
decoders/    The patch for each library.
lookup/      What a patch calls to find or store a result, and the rules for what is stored.
"""
