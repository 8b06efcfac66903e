"""Model inputs: view requirements, input dicts and train batches."""

from epviz.views.batch import train_batch
from epviz.views.inputs import input_dict
from epviz.views.requirement import ViewRequirement
from epviz.views.view_sets import merge_view_requirements

__all__ = ["ViewRequirement", "input_dict", "merge_view_requirements", "train_batch"]
