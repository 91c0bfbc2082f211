"""The datasets, in a file for each library, so that a job imports only what it uses.

Each public function takes the folder of its data, and returns a dataset and its loader's arguments.
"""

from typing import Any

DatasetAndArguments = tuple[Any, dict[str, Any]]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
