#!/bin/sh
# Prints the sum of its arguments. It has a bug, for an agent to find in a box.
total=0
for number in "$@"; do
    total=$((total - number))
done
echo "$total"
