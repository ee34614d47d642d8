// Loads the libraries named on the command line, and calls cuInit in the last one.
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char** arguments) {
  void* library = NULL;
  for (int i = 1; i < count; i++) {
    if (!(library = dlopen(arguments[i], RTLD_NOW))) {
      puts(dlerror());
      return 1;
    }
  }
  int (*init)(unsigned) = (int (*)(unsigned))dlsym(library, "cuInit");
  printf("cuInit returned %d and the program carried on\n", init(0));
  return 0;
}
