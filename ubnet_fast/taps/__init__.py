"""Where a backbone's feature maps are, and how to get them out of it. Private to `UBNet`."""
