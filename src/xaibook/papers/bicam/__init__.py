"""BiCAM on VOC and COCO: heads for their categories, and audits of the photos that a head never saw."""
