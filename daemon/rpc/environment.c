#include "daemon/rpc/environment.h"

#include "proto/file.h"

Json *call_environment(const Call *call) {
    Json *variables = json_object_new_object();
    AUTO_FREE char *path = call ? strf("/proc/%d/environ", (int)call_peer(call)) : NULL;
    AUTO_BUF Buf block = {0};
    if (path)
        file_read(path, 8 * MIB, &block, NULL);
    for (size_t at = 0, length; at < block.length; at += length + 1) {
        char *value = block.data + at;
        length = strlen(value);
        const char *name = strsep(&value, "=");
        if (value)
            json_set_str(variables, name, value);
    }
    return variables;
}
