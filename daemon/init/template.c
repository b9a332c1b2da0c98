#include "daemon/init/template.h"

#define INDENT "          "

static const char nixos_head[] =
    "  inputs.nixpkgs.url = \"github:NixOS/nixpkgs/nixos-26.05\";\n"
    "\n"
    "  outputs = { self, agentbox, nixpkgs }: {\n"
    "    nixosConfigurations = agentbox.lib.forAllVms (hostSystem: agentbox.lib.mkDevVm {\n"
    "      inherit hostSystem;\n"
    "      # A NixOS module: any NixOS option works beside `agentbox`.\n"
    "      extraConfig = { pkgs, ... }: {\n"
    "        agentbox = {\n";

static const char builtin_head[] = "\n"
                                   "  outputs = { self, agentbox }: {\n"
                                   "    packages = agentbox.lib.forAllSystems (hostSystem: {\n"
                                   "      agentbox = agentbox.lib.%s {\n"
                                   "        inherit hostSystem;\n"
                                   "        extraConfig.agentbox = {\n";

static void add_string(Buf *flake, const char *text) {
    buf_printf(flake, "\"");
    for (const char *c = text; *c; c++)
        buf_printf(flake, strchr("\"\\$", *c) ? "\\%c" : "%c", *c);
    buf_printf(flake, "\"");
}

static void add_option(Buf *flake, const char *name, const char *value) {
    if (!value)
        return;
    buf_printf(flake, INDENT "%s = ", name);
    add_string(flake, value);
    buf_printf(flake, ";\n");
}

static void add_list(Buf *flake, const char *name, const Strv *items) {
    buf_printf(flake, INDENT "%s = [ ", name);
    for (size_t i = 0; i < items->count; i++) {
        add_string(flake, items->items[i]);
        buf_printf(flake, " ");
    }
    buf_printf(flake, "];\n");
}

static void add_packages(Buf *flake, const Plan *plan) {
    const Needs *needs = &plan->needs;
    if (streq(plan->guest, "nixos")) {
        AUTO_FREE char *names = strv_join(&needs->nixos, " ");
        buf_printf(flake, "\n" INDENT "packages.extra = with pkgs; [ %s%s];\n", names, *names ? " " : "");
    } else {
        add_option(flake, "debian.release", needs->recent_debian ? "trixie" : NULL);
        buf_printf(flake, "\n" INDENT "# Names as apt knows them.\n");
        add_list(flake, "packages.extra", &needs->debian);
        if (needs->npm.count)
            add_list(flake, "packages.npm", &needs->npm);
    }
    if (needs->docker)
        buf_printf(flake, INDENT "docker.enable = true;\n");
}

static void add_source(Buf *flake, const Plan *plan) {
    const char *meaning = streq(plan->source, "git") ? "The box gets a clone, made with your credentials."
                          : streq(plan->source, "mount")
                              ? "The box writes straight to this folder."
                              : "Your edits reach the box; its own come back by `agentbox pull`.";
    buf_printf(flake, "\n" INDENT "# %s\n", meaning);
    add_option(flake, "project.source.type", plan->source);
    add_option(flake, "project.source.git.url", plan->git_url);
    add_option(flake, "project.source.git.ref", plan->git_ref);
}

char *template_flake(const Plan *plan) {
    AUTO_BUF Buf flake = {0};
    bool nixos = streq(plan->guest, "nixos"), sandbox = streq(plan->guest, "host");
    buf_printf(&flake, "# This project's box. After an edit, run `agentbox up --yes`.\n"
                       "{\n"
                       "  inputs.agentbox.url = \"flake:agentbox\"; # supplied by agentboxd\n");
    if (nixos)
        buf_printf(&flake, "%s", nixos_head);
    else
        buf_printf(&flake, builtin_head, sandbox ? "mkSandbox" : "mkDebianVm");

    add_option(&flake, "vm.hostname", plan->hostname);
    if (!sandbox)
        add_packages(&flake, plan);
    buf_printf(&flake,
               "\n" INDENT "# What the box may reach: presets, \"host\", \"*.domain\" or \"host:port\".\n");
    add_list(&flake, "networking.allow", &plan->needs.presets);
    add_source(&flake, plan);
    for (size_t i = 0; i < plan->agents.count; i++) {
        const char *name = plan->agents.items[i];
        buf_printf(&flake, "\n" INDENT "%s.enable = true;\n", name);
        buf_printf(&flake,
                   INDENT "# %s.apiKeyFromHost = true;     # your API key, which the box never sees\n", name);
        buf_printf(&flake, INDENT "# %s.syncConfigFromHost = true; # or a copy of your login and settings\n",
                   name);
    }
    buf_printf(&flake, "        };\n      };\n    });\n  };\n}\n");
    return xstrdup(flake.data);
}
