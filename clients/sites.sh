#!/usr/bin/env bash
# Deals a table's users out to four sites, each with a network namespace and a cable to the
# organizer, who cannot read their files. Then compares their models with `fit` on the whole table.
# Usage: sites.sh NEW_FOLDER TABLE.csv USER_COLUMN LABEL_COLUMN [OPTIONS OF fit AND host]...
set -euo pipefail
if [[ -z ${IN_NAMESPACE:-} ]]; then
  # This is the organizer's network. Leaving the process namespace ends all that was started in it.
  IN_NAMESPACE=1 exec unshare --net --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
source "$(dirname "$0")/cable.sh"
folder=${1:?give a new folder} table=$(realpath "${2:?give a table}")
user=${3:?name the column of users} label=${4:?name the column to predict}
shift 4
sites=(north south east west) organizer=10.77.0.1
mkdir -p "$(dirname "$folder")"
mkdir "$folder" "$folder/sites"
cd "$folder"

python - "$table" "$user" "${sites[@]}" <<'END'
import sys
from pathlib import Path

import pandas as pd

table, user, *sites = sys.argv[1:]
rows = pd.read_csv(table, dtype=str, keep_default_na=False)
for place, own in rows.groupby(rows[user].factorize()[0] % len(sites)):
    Path("sites", sites[place]).mkdir()
    own.to_csv(Path("sites", sites[place], "rows.csv"), index=False)
END

SECONDS=0
ip link set lo up
ip address add $organizer/32 dev lo
# The organizer sees an empty table and no site's folder or process, and has no right to undo that.
unshare --mount --pid --fork --kill-child --mount-proc bash -euc '
  mount -t tmpfs none sites
  mount --bind /dev/null "$0"
  [[ ! -s $0 && -z $(ls sites) ]]
  exec setpriv --bounding-set -all --inh-caps -all "$@"' "$table" \
  fedpersonal host --label "$label" --sites "$(IFS=, && echo "${sites[*]}")" \
  --address $organizer --out server "$@" &
commands=($!)
until [[ -e server/connection/status.json ]]; do
  kill -0 "${commands[0]}"
  sleep 0.2
done

for n in "${!sites[@]}"; do
  site=${sites[n]}
  cable "$n" $organizer
  nsenter --target $holder --net fedpersonal join "server/invitations/$site.json" \
    "sites/$site/rows.csv" --user "$user" --share-scores --out "sites/$site/fit" \
    >"sites/$site/log.txt" 2>&1 &
  commands+=($!)
done
# In the order of ending, since the organizer would wait for a site that has failed.
for _ in "${commands[@]}"; do
  wait -n || { tail -n 3 sites/*/log.txt && exit 1; }
done
unshare --net fedpersonal predict sites/north/fit sites/north/rows.csv --out predictions.csv
took=$SECONDS

fedpersonal fit "$table" --user "$user" --label "$label" --out joined "$@" >joined.txt
python - <<'END'
import json
from pathlib import Path

for name, folder in {"at the sites": "server", "of the joined table": "joined"}.items():
    scores = json.loads(Path(folder, "diagnostics.json").read_text())["scores"]["kept"]["by_user"]
    means = (f"{metric} {total / users:.4f}" for metric, (total, users) in scores.items())
    print(f"Means over users {name}: {', '.join(means)}")
END
echo "From host to predict: $took s"
