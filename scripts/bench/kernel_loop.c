// The baseline for reading: nine columns of every kernel, through libsqlite3, and nothing else.
#include <sqlite3.h>
#include <stdio.h>

int main(int argc, char** argv) {
  const char* query =
      "SELECT start, end, deviceId, streamId, correlationId, globalPid, demangledName, shortName, "
      "graphNodeId FROM CUPTI_ACTIVITY_KIND_KERNEL";
  sqlite3* database;
  sqlite3_stmt* rows;
  if (argc != 2 ||
      sqlite3_open_v2(argv[1], &database, SQLITE_OPEN_READONLY | SQLITE_OPEN_NOMUTEX, NULL) ||
      sqlite3_prepare_v2(database, query, -1, &rows, NULL)) {
    return 1;
  }
  unsigned long long sum = 0;
  while (sqlite3_step(rows) == SQLITE_ROW) {
    for (int column = 0; column < 9; ++column) sum += sqlite3_column_int64(rows, column);
  }
  printf("%llu\n", sum);
  return 0;
}
