package com.sun.jersey.spi.container.servlet;

/** In place of Jersey 1, which no package has. HDFS needs it only for WebHDFS. */
public class ServletContainer extends javax.servlet.http.HttpServlet {}
