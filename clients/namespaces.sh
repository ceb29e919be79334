#!/usr/bin/env bash
# Rehearses a federation whose server and three nodes each have a network namespace. Each node
# has a cable to the server and nothing else. Usage: namespaces.sh NEW_FOLDER [EXPERIMENT.yaml]
set -euo pipefail
if [[ -z ${IN_NAMESPACE:-} ]]; then
  # This is the server's network. Leaving the process namespace ends all that was started in it.
  IN_NAMESPACE=1 exec unshare --net --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
source "$(dirname "$0")/cable.sh"
folder=${1:?give a new folder}
experiment=${2:-$(dirname "$0")/../src/fedpersonal/config/rehearsal.yaml}
server=10.77.0.1

fedpersonal shard "$experiment" --nodes 3 --out "$folder"
fedpersonal deploy "$folder" --host $server >/dev/null
ip link set lo up
ip address add $server/32 dev lo
"$folder/server/start.sh" >"$folder/server/log.txt" 2>&1 &
until (: </dev/tcp/127.0.0.1/9092) 2>/dev/null; do
  kill -0 $!
  sleep 0.5
done
"$folder/server/register.sh"

for n in 0 1 2; do
  cable "$n" $server
  nsenter --target $holder --net "$folder/node-$n/start.sh" >"$folder/node-$n/log.txt" 2>&1 &
done
"$folder/server/run.sh"
