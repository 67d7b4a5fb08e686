"""Studies from the hospital's archive, for training and as priors. They are never added to the node's scans."""
