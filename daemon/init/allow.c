/* The method "allow": approves a project's config, and lists what that covers. */
#include "daemon/box/box.h"
#include "daemon/build/approval.h"

static int allow_run(Call *call, Error **error) {
    AUTO_FREE char *project = project_find(json_str(call->params, "project"), NULL, error);
    AUTO_FILES ConfigFiles files = {0};
    if (!project || config_read(project, &files, error) < 0 || approval_add(project, &files, error) < 0)
        return -1;
    json_set_str(call->result, "project", project);
    Json *names = json_ensure_array(call->result, "files");
    for (size_t i = 0; i < files.count; i++)
        json_append(names, json_object_new_string(files.items[i].path));
    return 0;
}

RPC_METHOD(allow_method) = {"allow", BOX_PARAMS, allow_run};
