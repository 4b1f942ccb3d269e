# Each simulated hospital's synthetic patients, from a scanner of its own.
set -eu
seed=0
for site in $SITES; do
    seed=$((seed + 1))
    [ -e "/data/$site/manifest.csv" ] || oncofed phantoms "/data/$site" --task "$TASK" --seed $seed
done
