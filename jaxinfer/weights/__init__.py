"""How the device holds a model's weights: their formats, their packing and each rank's part."""
