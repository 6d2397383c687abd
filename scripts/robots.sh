# Install LeRobot beside replaytool, in one pip command. Source it after environment.sh, in a conda
# environment that has the packages in $ROBOT_PACKAGES, since PyPI's builds of them need CUDA.
export HF_HUB_OFFLINE=1  # or LeRobot looks for missing files on the Hub
pip_unpinned 'lerobot[dataset,accelerate-dep,diffusion]==0.7.1' 'minari[hdf5]==0.6.0' "$@"
pip check
