# Make an environment with LeRobot and Minari in the folder $1, and put it first on PATH. Further
# arguments join the same pip command. PyTorch and torchcodec are conda-forge's builds for the CPU.
export VENV=$1
[ -d "$VENV" ] || micromamba create --quiet --yes --prefix "$VENV" --override-channels \
    --channel conda-forge pip python=3.12 ffmpeg pytorch-cpu 'torchvision=*=cpu*' 'torchcodec=*=cpu*'
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
export HF_HUB_OFFLINE=1  # or LeRobot looks for missing files on the Hub
pip_unpinned 'lerobot[dataset,accelerate-dep,diffusion]==0.7.1' 'minari[hdf5]==0.6.0' "${@:2}"
