/* The commands `init` and `allow`. */
#include "client/cli.h"

#include "proto/text.h"

#include <stdio.h>

static void print_line(const char *label, const char *text) {
    AUTO_FREE char *safe = text_safe(text ? text : "");
    printf("%s%s\n", label, safe);
}

static void print_init(Json *result) {
    const char *guest = json_str(result, "guest");
    AUTO_FREE char *choice =
        streq(guest, "host")
            ? xstrdup("bubblewrap, on the host's own system")
            : strf("%s VM (%s)", streq(guest, "nixos") ? "NixOS" : "Debian", json_str(result, "reason"));
    AUTO_STRV Strv detected = {0};
    json_strv(result, "detected", &detected);
    AUTO_FREE char *found = strv_join(&detected, ", ");
    print_line("Wrote ", json_str(result, "path"));
    print_line("Box:   ", choice);
    print_line("Found: ", detected.count ? found : "no language that agentbox knows");
    print_line("Next:  ", json_flag(result, "approved")
                              ? "agentbox up"
                              : "read the files that .agentbox/ already held, then run `agentbox allow`");
}

static int init_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    json_share(params, cli->options, "guest");
    json_share(params, cli->options, "backend");
    json_share(params, cli->options, "source");
    if (json_get(cli->options, "agent"))
        json_set(params, "agents", json_object_get(json_get(cli->options, "agent")));
    return cli_report(cli, "init", params, print_init, error);
}

CLI_COMMAND(init_command) = {
    .name = "init",
    .summary = "Write .agentbox/flake.nix from what the project holds",
    .details = "Finds the project's languages and tools, and writes a short flake with their packages and\n"
               "registries. It approves what it writes, and never overwrites a config.",
    .example = "agentbox init --agent claudecode",
    .options =
        CLI_OPTIONS({"guest", 0, "nixos|debian", "the VM's system (NixOS where Nix can build it)", false},
                    {"backend", 0, "vm|bwrap", "a virtual machine (the default), or bubblewrap", false},
                    {"source", 0, "copy|git|mount", "how the project gets into the box (copy)", false},
                    {"agent", 0, "NAME", "turn on an agent tool, such as claudecode or codex", true}),
    .reports = true,
    .run = init_run,
};

static void print_allow(Json *result) {
    print_line("Approved the config of ", json_str(result, "project"));
    JSON_FOREACH (file, json_get(result, "files"))
        print_line("  ", json_str(file, NULL));
}

static int allow_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    return cli_report(cli, "allow", params, print_allow, error);
}

CLI_COMMAND(allow_command) = {
    .name = "allow",
    .summary = "Approve the project's present config",
    .details =
        "A config is code, and can share any of your files with the box, so nothing is built from one\n"
        "until you approve it. Read it first. Any change to it needs a new approval.",
    .example = "agentbox allow",
    .reports = true,
    .run = allow_run,
};
