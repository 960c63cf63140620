#!/usr/bin/env bash
# The first process of the cluster's namespaces, in the folder that cluster.py has prepared. Its end ends all the others.
set -euo pipefail
ip link set lo up
ip address add "$NODE_ADDRESS/32" dev lo
for folder in /run /var/lib /var/log /dev/shm /sys/fs/cgroup; do
    mount -t tmpfs tmpfs "$folder"
done
for controller in $CONTROLLERS; do
    mkdir "/sys/fs/cgroup/${controller#name=}"
    mount -t cgroup -o "${controller/name=/none,name=}" cgroup "/sys/fs/cgroup/${controller#name=}"
done
# The kubelet would retune the host unless it finds these values. It gets private files that have them.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    file=/run/$(basename "${setting%=*}")
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
for folder in vm kernel fs; do
    mount --rbind "/proc/sys/$folder" "/proc/sys/$folder"
    mount -o remount,bind,ro "/proc/sys/$folder"
done
mount --make-rshared /

start() { "$@" >"$1.log" 2>&1 & }
start containerd --config containerd.toml
start etcd --data-dir /run/etcd
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address "$NODE_ADDRESS" \
    --cert-dir certificates --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv \
    --service-cluster-ip-range 10.96.0.0/24 --endpoint-reconciler-type none --disable-admission-plugins ServiceAccount \
    --service-account-key-file tls.key --service-account-signing-key-file tls.key --service-account-issuer local \
    --kubelet-preferred-address-types InternalIP
until ctr --namespace k8s.io images import --snapshotter native image.tar; do sleep 1; done
until kubectl get --raw /readyz; do sleep 1; done
start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 --pvclaimbinder-sync-period 2s
start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
start kubelet --config kubelet.json --kubeconfig "$KUBECONFIG" --hostname-override node --node-ip "$NODE_ADDRESS" \
    --root-dir "$PWD/kubelet"
until kubectl wait --for condition=Ready node/node; do sleep 1; done
touch ready
wait
