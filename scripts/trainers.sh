# Install the trainers that the drop-ins and the exports are tested with. Source it after
# environment.sh. Ray's classes are only imported: starting it contacts cloud metadata addresses.
pip_install torch torchdata stable-baselines3
# MushroomRL pins NumPy 1, but its drop-ins' pickles from release 0.2.0 need NumPy 2. CI's
# `trainers` job tests it with its own pins.
pip_install joblib matplotlib pygame scikit-learn scipy tqdm
pip_install --no-deps mushroom-rl==1.10.2

export REPLAYTOOL_RLLIB=$venv/rllib
[ -d "$REPLAYTOOL_RLLIB" ] || pip_unpinned --target "$REPLAYTOOL_RLLIB" 'ray[rllib]==2.61.0' \
    msgpack-numpy
