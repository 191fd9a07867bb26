/* The primary commands of SPC-4, which every kind of device has, and third-party copy. Each serves
 * one or more rows of the table in target/dispatch.c. */
#pragma once

#include "block/task/task.h"

task_step serve_inquiry, serve_log_sense, serve_mode_sense, serve_mode_select;
task_step serve_request_sense, serve_report_luns, serve_send_diagnostic;
task_step serve_report_opcodes, serve_report_functions;
task_step serve_reserve, serve_release, serve_reserve_in, serve_reserve_out;
task_step serve_report_port_groups, serve_set_port_groups;
task_step serve_extended_copy, serve_populate_token, serve_write_using_token;
task_step serve_copy_parameters, serve_copy_status, serve_abort_copy;
