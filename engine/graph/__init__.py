"""A model as a recorded program of ops, and what a back end must offer to run one."""
