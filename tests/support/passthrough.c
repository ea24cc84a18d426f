/* A FUSE view of a folder with a name limit, as on eCryptfs, or a delay, as on NFS.
 *
 *   BACKING=dir [NAME_LIMIT=143] [DELAY_US=1000] [NO_LOCKS=1] passthrough MOUNTPOINT
 *
 * Two mounts of one folder are as two NFS clients. Locks reach across them, and reading a file
 * that has been replaced or removed fails with ESTALE.
 */
#define FUSE_USE_VERSION 31
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

static int home, name_limit = 255, delay_us;

static const char *below(const char *path) {
    if (delay_us) usleep(delay_us);
    return path[1] ? path + 1 : ".";
}
static int result(long value) { return value < 0 ? -errno : (int)value; }

typedef struct fuse_file_info Info;

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    config->use_ino = config->hard_remove = 1;
    return NULL;
}
static int on_getattr(const char *path, struct stat *status, Info *info) {
    if (info) return result(fstat(info->fh, status));
    if (strlen(strrchr(path, '/') + 1) > name_limit) return -ENAMETOOLONG;
    return result(fstatat(home, below(path), status, AT_SYMLINK_NOFOLLOW));
}
static int on_readdir(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset, Info *info,
                      enum fuse_readdir_flags flags) {
    DIR *folder = fdopendir(openat(home, below(path), O_RDONLY));
    if (!folder) return -ENOENT;
    for (struct dirent *item; (item = readdir(folder));) {
        struct stat status = {.st_ino = item->d_ino, .st_mode = item->d_type << 12};
        fill(buffer, item->d_name, &status, 0, 0);
    }
    return closedir(folder);
}
static int on_create(const char *path, mode_t mode, Info *info) {
    int file = openat(home, below(path), info->flags, mode);
    info->fh = file;
    return file < 0 ? -errno : 0;
}
static int on_open(const char *path, Info *info) { return on_create(path, 0, info); }
static int on_read(const char *path, char *data, size_t size, off_t at, Info *info) {
    below("/");
    struct stat status;
    if (!fstat(info->fh, &status) && !status.st_nlink) return -ESTALE;
    return result(pread(info->fh, data, size, at));
}
static int on_write(const char *path, const char *data, size_t size, off_t at, Info *info) {
    return result(pwrite(info->fh, data, size, at));
}
static int on_release(const char *path, Info *info) { return result(close(info->fh)); }
static int on_flock(const char *path, Info *info, int operation) {
    return getenv("NO_LOCKS") ? -ENOLCK : result(flock(info->fh, operation));
}
static int on_mkdir(const char *path, mode_t mode) { return result(mkdirat(home, below(path), mode)); }
static int on_unlink(const char *path) { return result(unlinkat(home, below(path), 0)); }
static int on_rmdir(const char *path) { return result(unlinkat(home, below(path), AT_REMOVEDIR)); }
static int on_rename(const char *from, const char *to, unsigned flags) {
    return result(renameat(home, below(from), home, below(to)));
}
static int on_link(const char *from, const char *to) {
    return result(linkat(home, below(from), home, below(to), 0));
}
static int on_chmod(const char *path, mode_t mode, Info *info) {
    return result(fchmodat(home, below(path), mode, 0));
}
static int on_utimens(const char *path, const struct timespec times[2], Info *info) {
    return result(utimensat(home, below(path), times, 0));
}
static int on_statfs(const char *path, struct statvfs *status) { return result(fstatvfs(home, status)); }

int main(int argc, char **argv) {
    static const struct fuse_operations operations = {
        .init = on_init, .getattr = on_getattr, .readdir = on_readdir, .create = on_create,
        .open = on_open, .read = on_read, .write = on_write, .release = on_release,
        .mkdir = on_mkdir, .unlink = on_unlink, .rmdir = on_rmdir, .rename = on_rename,
        .link = on_link, .chmod = on_chmod, .utimens = on_utimens, .statfs = on_statfs,
        .flock = on_flock,
    };
    home = open(getenv("BACKING"), O_RDONLY);
    if (getenv("NAME_LIMIT")) name_limit = atoi(getenv("NAME_LIMIT"));
    if (getenv("DELAY_US")) delay_us = atoi(getenv("DELAY_US"));
    return fuse_main(argc, argv, &operations, NULL);
}
