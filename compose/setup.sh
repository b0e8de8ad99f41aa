#!/bin/sh
# Makes the keys and settings of the three hospitals in compose.yml, and has each trust the others.
# Run again, it replaces no key.
#
#     setup.sh ROOT SCHEMA [OPTIONS OF wardmesh init]
set -eu
root=$1 schema=${2:?name the schema file}
shift 2
umask 077

for name in north south east; do
    node=$root/$name
    [ -e "$node/node.toml" ] || wardmesh init "$node" --name "$name" --schema "$schema" \
        --listen "$name-broker:8883" --bind "$name-broker:8883" --mosquitto "$name-broker:8883" "$@"
    # A published port is not the container's loopback, and beyond loopback a node speaks only TLS.
    if ! grep -q '^certificate' "$node/node.toml"; then
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 825 -subj "/CN=$name" \
            -addext "subjectAltName=DNS:$name,DNS:localhost" -keyout "$node/http.key" -out "$node/http.pem"
        sed -i "s|^listen = .*|listen = \"$name:8443\"\ncertificate = \"http.pem\"\nkey = \"http.key\"|" \
            "$node/node.toml"
    fi
done

for name in north south east; do
    # A roster that has members is the operator's by now: adding again would undo a revocation.
    grep -q '^\[\[members\]\]' "$root/$name/consortium.toml" ||
        wardmesh roster add "$root/$name" "$root"/*/card.toml
done
