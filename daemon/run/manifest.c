#include "daemon/run/manifest.h"

#define HOME "/home/dev"

Json *run_manifest(Json *params, bool project_in_memory, bool keeps_work) {
    bool vm = streq(json_str(params, "backend"), "vm");
    Json *manifest = JSON_OBJECT("backend", vm ? "vm" : "bwrap", "guest", vm ? "debian" : "host");
    json_set_int(manifest, "version", 1);
    Json *details = json_ensure_object(manifest, vm ? "debian" : "sandbox");
    if (!vm) {
        json_set_bool(details, "projectInMemory", project_in_memory);
        json_set_bool(details, "endsWithDaemon", !keeps_work);
    }

    Json *settings = json_ensure_object(manifest, "settings");
    json_set(settings, "vm", JSON_OBJECT("hostname", "agentbox", "accel", "auto"));
    json_set_int(json_get(settings, "vm"), "idleSuspendMinutes", 0);
    json_set(settings, "user", JSON_OBJECT("name", "dev", "home", HOME, "shell", "bash"));
    json_set_bool(json_ensure_object(json_ensure_object(settings, "development"), "nix"), "enableFlakes",
                  true);

    Json *source =
        JSON_OBJECT("type", json_flag(params, "write") ? "mount" : "copy", "refresh", "if-missing");
    json_set_bool(source, "required", true);
    json_set(settings, "project", JSON_OBJECT("destPath", HOME "/project"));
    json_set(json_get(settings, "project"), "source", source);

    Json *networking = JSON_OBJECT("mode", "allowlist");
    json_ensure_array(networking, "allow");
    json_share(networking, params, "allow");
    json_set_bool(json_ensure_object(networking, "ssh"), "enable", false);
    json_set(settings, "networking", networking);
    return manifest;
}
