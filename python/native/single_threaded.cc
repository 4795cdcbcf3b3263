// Debian compiles libyaml-cpp.a for programs only, and so it cannot reach this variable of the C library from
// a module. It gets a private one, which says what is true here: that there may be several threads.
extern "C" {
char __libc_single_threaded = 0;  // NOLINT(readability-identifier-naming)
}
