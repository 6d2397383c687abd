# Install the trainers that the drop-ins and the exports are tested with. Source it after
# environment.sh. Ray's classes are only imported: starting it contacts cloud metadata addresses.
pip_install torch stable-baselines3
# MushroomRL's own requirements would add an OpenCV that needs a display's libraries.
pip_install joblib matplotlib pygame scikit-learn scipy tqdm
pip_install --no-deps mushroom-rl==1.10.2

# ML-Agents needs older libraries than replaytool does, so it gets a folder of its own.
export REPLAYTOOL_MLAGENTS=$venv/mlagents REPLAYTOOL_RLLIB=$venv/rllib
[ -d "$REPLAYTOOL_MLAGENTS" ] || pip_unpinned --target "$REPLAYTOOL_MLAGENTS" --no-deps \
    --ignore-requires-python --only-binary :all: mlagents==1.1.0 mlagents-envs==1.1.0 \
    protobuf==3.20.3 numpy==1.23.5 h5py==3.10.0 cattrs==1.5.0 'setuptools<70' attrs grpcio pyyaml
[ -d "$REPLAYTOOL_RLLIB" ] || pip_unpinned --target "$REPLAYTOOL_RLLIB" 'ray[rllib]==2.61.0' \
    msgpack-numpy
