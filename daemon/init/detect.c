#include "daemon/init/detect.h"

#include "daemon/build/files.h"
#include "proto/file.h"

#include <fnmatch.h>

enum { BOOKWORM_NODE = 18 };

/* Lists are words with spaces between. */
typedef struct Detector {
    const char *files;   /* patterns, in any letter case; one match is enough */
    const char *manager; /* or this name in package.json's "packageManager" */
    const char *nixos, *debian, *npm, *presets;
    bool docker;
    bool recent_debian; /* bookworm's version is too old for most projects */
} Detector;

static const Detector detectors[] = {
    {"package.json", .nixos = "nodejs", .debian = "nodejs npm", .presets = "npm"},
    {"pnpm-lock.yaml", "pnpm", .nixos = "pnpm", .npm = "pnpm@10", .presets = "npm"},
    {"yarn.lock", "yarn", .nixos = "yarn", .npm = "yarn", .presets = "npm"},
    {"bun.lock bun.lockb", "bun", .nixos = "bun", .npm = "bun", .presets = "npm"},
    {"go.mod go.work", .nixos = "go gcc", .debian = "golang-go build-essential", .presets = "go",
     .recent_debian = true},
    {"Cargo.toml", .nixos = "cargo rustc gcc pkg-config", .debian = "cargo rustc build-essential pkg-config",
     .presets = "crates", .recent_debian = true},
    {"requirements*.txt pyproject.toml setup.py", .nixos = "python3 python3Packages.pip",
     .debian = "python3 python3-pip python3-venv", .presets = "pypi"},
    {"uv.lock", .nixos = "uv", .presets = "pypi"},
    {"Gemfile", .nixos = "ruby bundler gcc gnumake", .debian = "ruby ruby-dev bundler build-essential",
     .presets = "rubygems"},
    {"Makefile GNUmakefile Makefile.in", .nixos = "gcc gnumake", .debian = "build-essential"},
    {"configure.ac configure.in", .nixos = "gcc gnumake autoconf automake libtool pkg-config",
     .debian = "build-essential autoconf automake libtool pkg-config"},
    {"CMakeLists.txt", .nixos = "gcc gnumake cmake pkg-config", .debian = "build-essential cmake pkg-config"},
    {"meson.build", .nixos = "gcc meson ninja pkg-config", .debian = "build-essential meson pkg-config"},
    {"Dockerfile Dockerfile.* *.Dockerfile compose.y*ml docker-compose*.y*ml", .presets = "docker",
     .docker = true},
};

static void add_words(Strv *list, const char *words) {
    AUTO_FREE char *copy = xstrdup(words);
    for (char *rest = copy, *word; (word = strsep(&rest, " "));)
        if (!strv_has(list, word))
            strv_add(list, word);
}

static const char *first_match(const char *patterns, const Strv *names) {
    AUTO_STRV Strv list = {0};
    add_words(&list, patterns);
    for (size_t i = 0; i < list.count; i++)
        for (size_t j = 0; j < names->count; j++)
            if (fnmatch(list.items[i], names->items[j], FNM_CASEFOLD) == 0)
                return names->items[j];
    return NULL;
}

static Json *read_package(const char *project, Error **error) {
    AUTO_FREE char *path = strf("%s/package.json", project);
    AUTO_BUF Buf text = {0};
    if (!file_exists(path) || file_read_typed(path, 16 * MIB, &text, error) < 0)
        return NULL;
    return json_parse(buf_text(&text), text.length, error);
}

/* By the first number of a range such as ">=20.11" or "^18 || ^20". */
static bool needs_recent_node(const char *range) {
    return range && *range != '<' && strtol(range + strcspn(range, "0123456789"), NULL, 10) > BOOKWORM_NODE;
}

int needs_detect(const char *project, Needs *needs, Error **error) {
    AUTO_STRV Strv names = {0};
    if (dir_list(project, &names, error) < 0)
        return -1;
    AUTO_JSON Json *package = read_package(project, &needs->unread);
    const char *pinned = json_str(package, "packageManager"); /* such as "pnpm@9.1.0" */
    AUTO_FREE char *manager = pinned ? xstrndup(pinned, strcspn(pinned, "@")) : NULL;
    needs->recent_debian = needs_recent_node(json_str(package, "engines.node"));
    for (const Detector *detector = detectors; detector < detectors + COUNT(detectors); detector++) {
        const char *found = first_match(detector->files, &names);
        if (found)
            strv_add(&needs->evidence, found);
        else if (!streq(detector->manager, manager))
            continue;
        add_words(&needs->nixos, detector->nixos);
        add_words(&needs->debian, detector->debian);
        add_words(&needs->npm, detector->npm);
        add_words(&needs->presets, detector->presets);
        needs->docker |= detector->docker;
        needs->recent_debian |= detector->recent_debian;
    }
    return 0;
}

void needs_clear(Needs *needs) {
    strv_clear(&needs->evidence);
    strv_clear(&needs->nixos);
    strv_clear(&needs->debian);
    strv_clear(&needs->npm);
    strv_clear(&needs->presets);
    error_clear(&needs->unread);
}
