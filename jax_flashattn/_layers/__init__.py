"""What the NNX and Linen modules are built from. Nothing here imports Flax."""
