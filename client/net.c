/* The commands `net` and `forward`. */
#include "client/cli.h"

#include "client/display.h"
#include "proto/text.h"

#include <stdio.h>
#include <time.h>

static int change_rules(Cli *cli, const char *method, void (*print)(Json *), Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    json_set(params, "destinations", json_from_strings((const char *const *)cli->arguments.items));
    return cli_report(cli, method, params, print, error);
}

static void print_changed(const char *verb, Json *result) {
    JSON_FOREACH (item, json_get(result, "changed"))
        printf("%s %s\n", verb, json_object_get_string(item));
}

static void print_allowed(Json *result) {
    print_changed("Allowed", result);
}

static void print_denied(Json *result) {
    print_changed("Denied", result);
}

static int allow_run(Cli *cli, Error **error) {
    return change_rules(cli, "net.allow", print_allowed, error);
}

static int deny_run(Cli *cli, Error **error) {
    return change_rules(cli, "net.deny", print_denied, error);
}

CLI_COMMAND(allow_command) = {
    .name = "net allow",
    .arguments = "HOST[:PORT]...",
    .min_arguments = 1,
    .max_arguments = ANY_NUMBER,
    .summary = "Let the box reach a host, at once and from now on",
    .details =
        "Takes host, *.domain, an address, a range or a preset such as npm or github. Without a port,\n"
        "it opens 80 and 443; HOST:* opens all.",
    .example = "agentbox net allow example.com db.example.com:5432",
    .reports = true,
    .run = allow_run,
};

CLI_COMMAND(deny_command) = {
    .name = "net deny",
    .arguments = "HOST[:PORT]...",
    .min_arguments = 1,
    .max_arguments = ANY_NUMBER,
    .summary = "Close a host to the box, and cut its open connections",
    .details = "Without a port, it closes all. It wins over the config and over earlier rules.",
    .example = "agentbox net deny example.com",
    .reports = true,
    .run = deny_run,
};

static void print_rules(Json *result) {
    printf("Mode: %s\n", json_str(result, "mode"));
    AUTO_STRV Strv cells = {0};
    strv_add(&cells, "RULE", "DESTINATION", "FROM");
    JSON_FOREACH (item, json_get(result, "configured"))
        strv_add(&cells, "allow", json_object_get_string(item), "config");
    JSON_FOREACH (port, json_get(result, "hostPorts"))
        strv_add(&cells, "host port", json_text(port), "config");
    JSON_FOREACH (rule, json_get(result, "rules")) {
        const char *verb = json_get(rule, "deny") ? "deny" : "allow";
        strv_add(&cells, verb, json_str(rule, verb), "command");
    }
    display_table(&cells, 3);
}

static int list_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    return cli_report(cli, "net.list", params, print_rules, error);
}

CLI_COMMAND(list_command) = {
    .name = "net list",
    .summary = "Show the box's network rules; a later one wins",
    .example = "agentbox net list",
    .reports = true,
    .run = list_run,
};

static void print_log(Json *result) {
    AUTO_STRV Strv cells = {0};
    strv_add(&cells, "TIME", "OUTCOME", "DESTINATION", "SENT", "RECEIVED", "NOTE");
    JSON_FOREACH (entry, json_get(result, "connections")) {
        char when[32];
        time_t seconds = json_int(entry, "time", 0);
        strftime(when, sizeof(when), "%F %T", localtime(&seconds));
        strv_add(&cells, when, json_str(entry, "outcome"));
        const char *host = json_str(entry, "host");
        strv_take(&cells,
                  strf(strchr(host, ':') ? "[%s]:%d" : "%s:%d", host, (int)json_int(entry, "port", 0)));
        strv_take(&cells, text_size((uint64_t)json_int(entry, "sent", 0)));
        strv_take(&cells, text_size((uint64_t)json_int(entry, "received", 0)));
        strv_add(&cells, json_flag(entry, "open") ? "open" : json_str(entry, "reason") ?: "");
    }
    display_table(&cells, 6);
}

/* The number that ends at `end`, or 0. */
static int number_up_to(const char *text, const char *end, long most) {
    long number = text + strspn(text, "0123456789") == end ? strtol(text, NULL, 10) : 0;
    return number > most ? 0 : (int)number;
}

static int log_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    const char *limit = json_str(cli->options, "limit");
    json_share(params, cli->options, "refused");
    if (limit)
        json_set_int(params, "limit", number_up_to(limit, limit + strlen(limit), INT32_MAX));
    if (!json_int(params, "limit", 1))
        return error_kind(error, "usage", "--limit takes a number above 0");
    return cli_report(cli, "net.log", params, print_log, error);
}

CLI_COMMAND(log_command) = {
    .name = "net log",
    .summary = "Show the box's allowed and refused connections",
    .example = "agentbox net log --refused",
    .options = CLI_OPTIONS({"refused", 0, NULL, "only those that were refused", false},
                           {"limit", 'n', "COUNT", "how many of the latest (100)", false}),
    .reports = true,
    .run = log_run,
};

static void print_port(Json *port) {
    printf("127.0.0.1:%d -> port %d in the box\n", (int)json_int(port, "host", 0),
           (int)json_int(port, "guest", 0));
}

static void print_ports(Json *result) {
    JSON_FOREACH (port, json_get(result, "ports"))
        print_port(port);
}

static int forward_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    bool removing = json_flag(cli->options, "remove");
    if (!cli->arguments.count)
        return removing ? error_kind(error, "usage", "--remove needs a port")
                        : cli_report(cli, "forward", params, print_ports, error);
    const char *text = cli->arguments.items[0], *colon = strchr(text, ':');
    int guest = number_up_to(colon ? colon + 1 : text, text + strlen(text), 65535);
    int host = colon ? number_up_to(text, colon, 65535) : 0;
    if (!guest || (colon && !host))
        return error_kind(error, "usage", "\"%s\" is not PORT or HOSTPORT:PORT, with numbers from 1 to 65535",
                          text);
    json_set_int(params, "port", guest);
    json_set_int(params, "hostPort", host);
    json_share(params, cli->options, "remove");
    return cli_report(cli, "forward", params, removing ? NULL : print_port, error);
}

CLI_COMMAND(forward_command) = {
    .name = "forward",
    .arguments = "[[HOSTPORT:]PORT]",
    .max_arguments = 1,
    .summary = "Open a port of the box on the host's 127.0.0.1",
    .details = "It stays across restarts. If the same port is taken on the host, a free one is used, unless\n"
               "HOSTPORT is given. Without an argument, lists the open ports.",
    .example = "agentbox forward 8080:3000",
    .options = CLI_OPTIONS({"remove", 0, NULL, "close it again", false}),
    .reports = true,
    .run = forward_run,
};
