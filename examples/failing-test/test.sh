#!/bin/sh
got=$("$(dirname "$0")/sum.sh" 1 2 3)
if [ "$got" != 6 ]; then
    echo "FAILED: 1 + 2 + 3 gave $got"
    exit 1
fi
echo passed
