/* One build: copy the approved config and our library aside, lock the inputs, run `nix build`, read the
 * manifest. */
#include "daemon/build/build.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/base/process.h"
#include "daemon/build/approval.h"
#include "daemon/build/explain.h"
#include "daemon/build/library.h"
#include "daemon/build/lock.h"
#include "daemon/build/nix.h"
#include "proto/file.h"

#include <unistd.h>

enum { MANIFEST_VERSION = 1 };

typedef struct Build {
    const char *project, *gc_root;
    ConfigFiles files;
    Nix nix;
    char *folder;         /* for scratch */
    char *copy, *library; /* in it: the project's files, and ours */
    char *flake;          /* the copy, as a flake reference */
    char *lock_name;      /* relative to the project */
    Json *manifest;
} Build;

static void build_clear(Build *build) {
    if (build->folder)
        io_remove(build->folder, NULL);
    files_clear(&build->files);
    nix_clear(&build->nix);
    free(build->folder);
    free(build->copy);
    free(build->flake);
    free(build->library);
    free(build->lock_name);
    json_clear(&build->manifest);
}

/* Nix cannot take every path in a flake reference, and refuses links on the way to one. */
static int copy_aside_work(void *argument, Error **error) {
    Build *build = argument;
    AUTO_FREE char *run = realpath(paths.run, NULL);
    AUTO_FREE char *folder = strf("%s/build-XXXXXX", run ? run : paths.run);
    if (!mkdtemp(folder))
        return error_errno(error, "cannot create %s", folder);
    build->folder = TAKE(folder);
    build->copy = strf("%s/project", build->folder);
    build->flake = strf("path:%s%s", build->copy, *build->files.prefix ? "/" CONFIG_FOLDER : "");
    build->library = strf("%s/library", build->folder);
    build->lock_name = strf("%sflake.lock", build->files.prefix);
    if (files_write(&build->files, build->copy, error) < 0)
        return -1;
    return library_write(build->library, error);
}

/* Runs a Nix command with our library as the input `agentbox`. */
static int run_with_library(const Build *build, const char *const *arguments, Buf *output, Error **error) {
    AUTO_STRV Strv all = {0};
    strv_add_array(&all, arguments);
    strv_add(&all, "--override-input", "agentbox");
    strv_take(&all, strf("path:%s", build->library));
    return nix_run(&build->nix, (const char *const *)all.items, output, error);
}

static int write_lock(const char *path, Json *lock, Error **error) {
    AUTO_FREE char *text = strf("%s\n", json_pretty(lock));
    return file_write(path, text, strlen(text), 0644, error);
}

/* The new lock follows from the approved flake, so it is approved too: as our copy has it, whatever has
 * happened to the project's files meanwhile. */
static int publish_lock(Build *build, Json *lock, Error **error) {
    AUTO_FREE char *path = strf("%s/%s", build->project, build->lock_name);
    const ConfigFile *before = files_find(&build->files, build->lock_name);
    AUTO_BUF Buf now = {0};
    if (file_exists(path) && (!before || file_read_typed(path, before->content.length * 2, &now, NULL) < 0 ||
                              !streq(buf_text(&now), buf_text(&before->content))))
        return 0;
    AUTO_ERROR Error *failure = NULL;
    if (write_lock(path, lock, &failure) < 0) {
        progress_notice(build->nix.progress, "The inputs are not pinned: %s", failure->message);
        return 0;
    }
    AUTO_FREE char *text = strf("%s\n", json_pretty(lock));
    files_put(&build->files, build->lock_name, text);
    return approval_add(build->project, &build->files, error);
}

/* Through the library's own lock: from 2.31 on, Nix ignores what the project's says of an overridden input.
 */
static int share_nixpkgs(const Build *build, Json *project_lock, Error **error) {
    AUTO_FREE char *path = strf("%s/flake.lock", build->library);
    AUTO_JSON Json *lock = json_load(path, error);
    if (!lock)
        return -1;
    lock_take_nixpkgs(lock, project_lock);
    return write_lock(path, lock, error);
}

static int lock_inputs(Build *build, Error **error) {
    AUTO_FREE char *path = strf("%s/%s", build->copy, build->lock_name);
    AUTO_JSON Json *before = NULL;
    const ConfigFile *file = files_find(&build->files, build->lock_name);
    if (file) {
        AUTO_JSON Json *given = json_parse(buf_text(&file->content), file->content.length, error);
        if (!given)
            return error_prefix(error, "%s (delete it to lock the inputs anew)", path);
        before = lock_without_library(given);
        if (write_lock(path, before, error) < 0)
            return -1;
    }
    if (run_with_library(build, ARGV("flake", "lock", build->flake), NULL, error) < 0)
        return -1;
    if (!file_exists(path)) /* It has no inputs. */
        return 0;
    AUTO_JSON Json *lock = json_load(path, error);
    if (!lock)
        return -1;
    AUTO_JSON Json *after = lock_without_library(lock);
    if (!lock_same(after, before) && publish_lock(build, after, error) < 0)
        return -1;
    return write_lock(path, after, error) < 0 ? -1 : share_nixpkgs(build, after, error);
}

static int build_output(const Build *build, Error **error) {
    AUTO_FREE char *system = nix_system();
    AUTO_STRV Strv outputs = {0};
    strv_take(&outputs, strf("nixosConfigurations.vm-%s.config.system.build.agentbox", system));
    strv_take(&outputs, strf("packages.%s.agentbox", system));
    for (size_t i = 0; i < outputs.count; i++) {
        AUTO_FREE char *target = strf("%s#%s", build->flake, outputs.items[i]);
        AUTO_ERROR Error *failure = NULL;
        if (run_with_library(build, ARGV("build", target, "--out-link", build->gc_root), NULL, &failure) == 0)
            return 0;
        if (!strstr(failure->message, "does not provide attribute"))
            return error_move(error, &failure);
    }
    return error_set(error,
                     "%s/%sflake.nix has neither nixosConfigurations.\"vm-%s\" (from lib.mkDevVm) nor "
                     "packages.%s.agentbox (from lib.mkDebianVm or lib.mkSandbox)",
                     build->project, build->files.prefix, system, system);
}

static int read_manifest(Build *build, Error **error) {
    AUTO_FREE char *output = link_read(build->gc_root);
    if (!output)
        return error_errno(error, "Nix left no result at %s", build->gc_root);
    AUTO_FREE char *link = strf("%s/manifest.nix", output);
    AUTO_FREE char *path = nix_real_path(&build->nix, link, error);
    build->manifest = path ? json_load(path, error) : NULL;
    if (!build->manifest)
        return error_prefix(error, "the flake's output does not come from agentbox.lib");
    if (json_int(build->manifest, "version", 0) != MANIFEST_VERSION)
        return error_set(error,
                         "the flake's manifest is not of version %d; its input must be named `agentbox`",
                         MANIFEST_VERSION);

    static const char *const boot_files[] = {"kernel", "initrd", "storeImage"};
    Json *boot = json_get_object(build->manifest, "boot");
    for (size_t i = 0; boot && i < COUNT(boot_files); i++) {
        const char *named = json_str(boot, boot_files[i]);
        AUTO_FREE char *real = named ? nix_real_path(&build->nix, named, error) : NULL;
        if (!real)
            return error_set(error, "the manifest has no boot.%s", boot_files[i]);
        json_set_str(boot, boot_files[i], real);
    }
    return 0;
}

static int add_sandbox_environment(const Build *build, Error **error) {
    Json *sandbox = json_get_object(build->manifest, "sandbox");
    const char *name = json_str(build->manifest, "settings.sandbox.devShell");
    if (!sandbox)
        return 0;
    AUTO_FREE char *store = strf("%s/nix/store", build->nix.root);
    json_set_str(sandbox, "store", store);
    if (!name)
        return 0;
    if (!build->files.has_root)
        return error_set(error, "sandbox.devShell names a shell of %s/flake.nix, which does not exist",
                         build->project);

    progress_step(build->nix.progress, "Building the dev shell");
    AUTO_FREE char *system = nix_system();
    AUTO_FREE char *target = strf("path:%s#devShells.%s.%s", build->copy, system, name);
    AUTO_FREE char *profile = strf("%s-shell", build->gc_root);
    const char *const *arguments =
        ARGV("print-dev-env", target, "--profile", profile, "--no-write-lock-file");
    AUTO_BUF Buf script = {0};
    if ((*build->files.prefix ? nix_run(&build->nix, arguments, &script, error)
                              : run_with_library(build, arguments, &script, error)) < 0)
        return -1;
    json_set_str(sandbox, "devEnv", buf_text(&script));
    return 0;
}

int config_build(const char *project, const char *gc_root, const Progress *progress, Json **built,
                 Error **error) {
    __attribute__((cleanup(build_clear))) Build build = {.project = project, .gc_root = gc_root};
    if (config_read(project, &build.files, error) < 0 || approval_check(project, &build.files, error) < 0 ||
        library_load(error) < 0 || task_offload(copy_aside_work, &build, error) < 0)
        return -1;
    nix_init(&build.nix, progress);
    progress_step(progress, "Building the configuration");

    AUTO_ERROR Error *failure = NULL;
    if (lock_inputs(&build, &failure) < 0 || build_output(&build, &failure) < 0 ||
        read_manifest(&build, &failure) < 0 || add_sandbox_environment(&build, &failure) < 0) {
        AUTO_FREE char *text =
            explain_nix_error(failure->message, project, &build.files, build.copy, build.nix.root);
        return error_kind(error, failure->kind ? failure->kind : "build", "the config does not build:\n%s",
                          text);
    }

    AUTO_FREE char *hash = files_hash(&build.files);
    *built = JSON_OBJECT("hash", hash, "library", library_hash());
    if (build.files.has_root)
        json_set(*built, "folders", files_folders(&build.files));
    json_set(*built, "manifest", TAKE(build.manifest));
    return 0;
}
