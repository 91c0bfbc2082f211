"""The stages that a batch passes, from the sampler to the loop. With every lever on, they are:

    keys    SamplerPass > Keys > RequestQueue > NextEpochPrefetcher
    worker  WorkerDataset > CachedFetcher > CachedDataset > Recording > _DatasetProxy
    loop    WorkerPool > WorkerReader > Transport > SwitchingTransport > Meter > ToDevice
            > EpochIterator

Guards and the other levers add no stage. They are hooks, in the two flat lists of a `Plan`.
"""
