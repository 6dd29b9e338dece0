"""Looking at clips, also at those that the gate withholds: the 3D viewer, and pictures."""
