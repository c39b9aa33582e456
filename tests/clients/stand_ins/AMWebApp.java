package org.apache.hadoop.mapreduce.v2.app.webapp;

/** Stands in for the web pages of MapReduce's master, which need Jersey 1. */
public class AMWebApp extends org.apache.hadoop.yarn.webapp.WebApp {
    public void setup() {}

    public void configureServlets() {}
}
