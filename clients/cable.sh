# For the scripts beside it. `cable N SERVER` makes a network namespace whose only route is to the
# address SERVER in this one, and sets `holder` to a process in it.
cable() {
  unshare --net sleep infinity &
  holder=$!
  while [[ $(readlink /proc/$holder/ns/net) == "$(readlink /proc/self/ns/net)" ]]; do sleep 0.1; done
  ip link add "to-node$1" type veth peer name cable netns $holder
  ip address add "10.78.$1.1/24" dev "to-node$1"
  ip link set "to-node$1" up
  nsenter --target $holder --net ip -batch - <<END
link set lo up
address add 10.78.$1.2/24 dev cable
link set cable up
route add $2 via 10.78.$1.1
END
}
