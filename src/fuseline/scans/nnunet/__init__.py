"""What an nnU-Net v2 model folder says, and how nnU-Net treats a scan before and after its network."""
