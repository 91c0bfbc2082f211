"""What a step changes and a test wants to see afterwards. autotune puts a list back as it was."""

from concurrent.futures import Executor


class Outside(Executor):
    """Stands for something outside the program. loadtune neither looks into nor restores an
    executor."""


class Journal(Outside):
    def __init__(self):
        self.entries = []

    def append(self, entry):
        self.entries.append(entry)

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, place):
        return self.entries[place]
