"""The keys under which a model's file holds what Voxelith knows beside its graph."""

SETTINGS = "voxelith.settings"  # as JSON, with a "version"
FOLDS = "voxelith.folds"  # the names of the folds that the graph averages, with commas between them
# A cascade is stored as two networks side by side, each with an input and an output, and the earlier stage is the
# second. Its own keys have this prefix, as have the names of its values.
EARLIER = "earlier_stage."
