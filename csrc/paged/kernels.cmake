# Paged attention's own kernels. rows.h explains the columns, and plan.h chooses among the rows.
